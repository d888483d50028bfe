from .adamw import CPUAdamW

__all__ = ["CPUAdamW"]
