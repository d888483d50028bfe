"""Runs llama.cpp's converter: converter.py SOURCE JOBS, where JOBS is JSON."""

import json
import runpy
import sys


def convert_all(source, jobs):
    """Each job is the converter's arguments. They share a process, since its imports take seconds."""
    sys.path.insert(0, source)
    from conversion import base

    prepare = base.TextModel.prepare_metadata

    def without_a_missing_tokenizer(self, vocab_only):
        if not (self.dir_model / "tokenizer_config.json").exists():
            self.set_vocab = self._set_vocab_none
        prepare(self, vocab_only)

    base.TextModel.prepare_metadata = without_a_missing_tokenizer
    for arguments in jobs:
        sys.argv = ["", *arguments]
        runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    convert_all(sys.argv[1], json.loads(sys.argv[2]))
