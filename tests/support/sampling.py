"""Sampling by its definition: sort, filter and take the best ratio of weight to noise, in float64."""

import math

import torch

# Of a sum of weights, or of a weight. An f32 exponent near 80 is itself rounded by 4e-6.
TOLERANCE = 2e-5


def exponential(*shape):
    return torch.empty(shape).exponential_()


class Ranking:
    """Each row's tokens from the most likely, and how many the filters keep: from `least` to `most`."""

    def __init__(self, logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
        logits, self.tokens = (each.flip(1) for each in logits.cpu().double().sort(dim=1, stable=True))
        self.is_valid = logits[:, 0].isfinite()  # NaN sorts highest.
        self.log_weights = (logits - logits[:, :1]) / temperature
        weights, kept = self.log_weights.exp(), logits > -math.inf
        if 0 < top_k < logits.shape[1]:
            kept &= logits >= logits[:, top_k - 1, None]
        through = (weights * kept).cumsum(1)
        ahead = (through - weights) / through[:, -1:]

        def count(slack):
            within_top_p = (ahead < top_p * slack) | (top_p == 1)
            within_min_p = (weights * slack >= min_p) | (weights == 1)
            return (kept & within_top_p & within_min_p).sum(1, keepdim=True).clamp(min=1)

        self.least, self.most = count(1 - TOLERANCE), count(1 + TOLERANCE)

    def check(self, tokens, noise):
        """A token may be kept, and none that must be kept beats it by more than a near tie."""
        tokens = tokens.cpu()
        assert tokens.dtype == torch.int64
        assert (tokens == -1).tolist() == (~self.is_valid).tolist()
        places = torch.arange(self.tokens.shape[1])
        scores = self.log_weights - noise.cpu().double().gather(1, self.tokens).log()
        drawn = scores.where((self.tokens == tokens[:, None]) & (places < self.most), -math.inf).amax(1)
        best = scores.where(places < self.least, -math.inf).amax(1)
        wrong = self.is_valid & ~(drawn >= best - TOLERANCE)
        assert not wrong.any(), f"rows {wrong.nonzero().flatten().tolist()} of {tokens.tolist()}"

    def at_the_edge(self, noise):
        """Noise that favours the last token that is kept, and still more the first that is not."""
        noise, columns = noise.clone(), self.tokens.shape[1]
        noise.scatter_(1, self.tokens.gather(1, self.most.clamp(max=columns - 1)), 1e-30)
        return noise.scatter_(1, self.tokens.gather(1, self.least - 1), 1e-20)


def check_sample(target, logits, **options):
    ranking, plain = Ranking(logits, **options), exponential(*logits.shape)
    for noise in (plain, ranking.at_the_edge(plain)):
        tokens = target.lanewise.functional.sampling.sample(logits, noise=noise.to(target.device), **options)
        ranking.check(tokens, noise)


def check_greedy(target, logits):
    tokens = target.lanewise.functional.sampling.greedy(logits)
    assert tokens.dtype == torch.int64
    assert tokens.tolist() == logits.cpu().argmax(1).tolist()
