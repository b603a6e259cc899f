"""The drift rule, as docs/rules.md states it, for a chain of fresh or of trained layers.

It holds until a head leaves, and for no softmax on a lone layer.
"""

from itertools import count
from math import gcd

import numpy as np

from references.directions import Muon, Sgd


class Drift:
    """`lr(t)` is the scheduler's multiplier, and `shares` are the arrays' groups' ratios."""

    validated = False

    def __init__(self, weights, directions, decay, total_steps, stride, trained, lr, shares):
        self.weights, self.directions, self.decay = weights, directions, decay
        self.total, self.stride, self.trained = total_steps, stride, trained
        self.lr, self.shares = lr, shares
        self.sgd = isinstance(directions[0], Sgd)
        self.beta = 0.9 if self.sgd else 0.85
        self.now = self.t = self.last = self.chase = self.newest = self.steepest = 0
        self.peak = self.warmed = self.usual = self.recent = self.path = self.left = 0.0
        self.coherence = 1 / self.noise(1)

        matrices = [w for w in weights if w.ndim > 1 and min(w.shape) > 1]
        sizes = [np.exp(np.log(np.abs(w)).mean()) for w in matrices]
        if not trained:
            sizes = np.maximum(sizes, [1 / np.e / np.sqrt(w.shape[1]) for w in matrices])
        self.size = np.percentile(sizes, 50, method="lower")
        self.reach = (13 if trained else 30) / np.linalg.norm([min(w.shape) for w in matrices])
        self.length = 5 / np.sqrt(sum(w.size for w in weights)) if self.sgd else np.inf
        muon = 3 * sum(isinstance(direction, Muon) for direction in directions) >= len(matrices)
        if muon and trained:
            self.reach = max(self.reach, 1.5 / np.sqrt(sum(min(w.shape) for w in matrices)))
        self.least, self.granted, self.earned, self.drop, self.straight = self.size, 0, 0, 0, -1
        self.lone, self.head_leaves = len(weights) == 2, False
        self.signal, self.early, self.credit = 1, 0, 0
        self.usual_drop = self.leap = self.most_alive = self.vanished = 0
        self.slopes = []
        self.has_head = not self.lone and len(weights[-2]) == 1
        if self.lone:
            self.reach, self.granted = np.inf, 4 * self.size
        self.x = min(self.reach, 0.05) * (0.25 if trained else 1)
        self.muon = muon and not trained
        self.slack = 0 if self.lone else 0.2 if self.muon else 0.45
        if self.muon:
            self.reach = 12 / len(matrices)
            self.x = min(self.reach, 0.8) / 4
        self.x = self.highest = self.x if trained else min(self.x, self.length * self.coherence)

    def noise(self, k):
        lags = np.abs(np.subtract.outer(range(k), range(k)))
        return np.sqrt(np.mean(self.beta**lags) * (1 - self.beta) / (1 + self.beta))

    def sample(self, arrays):
        """Each sampled entry, times the root of how many it stands for."""
        parts = []
        for a in arrays:
            least = max(1, min(self.stride, a.size // 3))
            strides = (k for k in count(least) if gcd(k, a.size) == 1)
            length = len(a.ravel()[:: next(strides)])
            strides = (k for k in count(1) if gcd(k, a.size) == 1)
            taken = next(t for k in strides if len(t := a.ravel()[::k]) == length)
            parts.append(taken * np.sqrt(a.size / length))
        return np.concatenate(parts)

    def schedule(self):
        """The decay so far, and the run's length."""
        t, lr = self.now, self.lr(self.now - 1)
        self.peak = max(self.peak, lr)
        annealing = (self.total + 1 - t) / (0.75 * self.total) if self.total else 1
        f = min(annealing, lr / self.peak)
        return f, self.total or min(max(1000, 10 * t), t / (1 - f) if f < 1 else np.inf)

    def chase_now(self):
        exempt = self.trained or self.sgd or self.t < 71
        return 0 if exempt else np.interp(self.left, [0.05, 0.15], [0, 1])

    def meet_surge(self):
        surge = self.t > 8 and self.newest > 10 * self.steepest
        share = self.steepest / self.newest if surge else 1
        if not surge or min(self.warmed, self.peak) < 1:
            self.steepest = max(self.steepest, self.newest)
        if surge:
            self.t = self.last = self.warmed = self.path = self.vanished = self.credit = 0
            self.slopes = []
            self.usual, self.recent = share * self.usual, share * self.recent
            self.coherence, self.highest, self.chase = 1 / self.noise(1), self.x, 0
            for direction in self.directions:
                direction.forget(share)

    def review_slopes(self):
        """Notes one that has vanished, and says whether they rise."""
        first = self.slopes[:8]
        if 4 * self.newest * max(first) < min(first) ** 2:
            self.vanished = self.t
        recent = np.mean(first)
        for slope in self.slopes[8:]:
            recent += (slope - recent) / 8
        return self.signal < 2 and recent > 1.25 * max(np.mean(self.slopes), min(first))

    def step(self, grads):
        self.rising = bool(self.slopes) and self.review_slopes()
        self.leap *= not self.rising
        self.meet_surge()
        self.now, self.t = self.now + 1, self.t + 1
        f, length = self.schedule()
        age, warm_up = min(self.t, 2000), 2.5 * np.sqrt(min(length, 2000))
        rms = np.sqrt(np.mean(np.concatenate([g.ravel() for g in grads]) ** 2))
        self.newest = rms
        self.slopes += [rms] * self.lone
        if self.t == 1:
            self.steep = rms / 10 > 4 * self.size
            self.granted = max(self.granted, rms * (len(grads[0]) if self.lone else 1) / 10)
        live = np.mean([np.mean(self.sample([g]) != 0) for g in grads])
        if self.sgd:
            grads = [g + self.decay * w for g, w in zip(grads, self.weights, strict=True)]
        growth, damping = (1, 1) if self.trained else (1 + age / 2000, max(1, self.coherence))
        kept = 1 - max(self.chase_now(), self.chase)
        top = 0.8 if self.muon and self.peak >= 1 else 0.4
        caution = max(0.5, 1 - self.chase)
        ceiling = caution * min(top, growth * self.reach / damping, growth * self.length)
        self.x = min(self.x, ceiling)
        self.warmed = min(1, self.warmed + 1 / warm_up)
        x = self.x
        if not (self.muon or self.sgd or self.trained) and self.t <= 71:
            x = np.interp(self.left, [0.05, 0.15], [x, min(x, 0.1)])
        size, leap = self.size, min(1, self.peak) * self.leap
        self.rate = f * max(min(self.warmed, self.peak) * x * size, leap)
        if self.now % min(17, 1 + self.now // 25) == 0:
            gain = (8 if self.trained and self.validated else 2) / (age + warm_up) * f * self.peak
            self.adapt(self.sample(self.weights), self.sample(grads), live, age, gain)
        self.path += self.rate
        if self.sgd:
            rms += self.decay * size
            self.usual += f * 3 / (age + 2) * (rms - self.usual)
            self.recent = 0.9 * self.recent + 0.1 * rms
            self.rate *= 0.1 / max(self.usual, self.recent)
        for w, g, direction, share in zip(
            self.weights, grads, self.directions, self.shares, strict=True
        ):
            decay = 0 if self.sgd else self.decay * w
            w -= share * self.rate * (direction.step(g, kept) + decay)

    def adapt(self, w, g, live, age, gain):
        first, k, self.last = self.last == 0, self.t - self.last, self.t
        self.highest = max(self.highest, self.x)
        if first:
            self.anchor, self.agreement, self.jitter = w, 0, 0
            self.alive, self.most_alive = live, max(live, self.most_alive)
            self.coherence = 1 / self.noise(k)
            self.drop, self.usual_drop, self.straight = 0, 0, -1
        else:
            a, moved = 3 * k / (age + 3 * k), w - self.w
            self.agreement += a * (2 * g @ (self.anchor - w) - self.agreement)
            self.jitter += a * ((g - self.g) @ moved / (1 - self.beta**k) - self.jitter)
            left = -g @ moved / np.abs([g @ moved, self.g @ moved]).max()
            self.left += a * (left - self.left)
            chase = np.clip(self.chase + (1.5 * self.chase_now() - 0.5) * k / self.t, 0, 1)
            self.chase = chase if min(self.warmed, self.peak) >= 1 else 0
            shares = self.sample(map(np.full_like, self.weights, self.shares, strict=True))
            speed = min(1, np.linalg.norm(moved) / np.linalg.norm(shares) / self.path)
            self.coherence += a * (speed / self.noise(k) - self.coherence)
            masks = [np.full(v.shape, v is self.weights[-2]) for v in self.weights]
            watched = g * (self.sample(masks) > 0) if self.has_head else g
            self.drop -= watched @ moved
            self.drop = max(0, self.drop) if self.lone else self.drop
            self.usual_drop += a * (self.drop - self.usual_drop)
            along = watched @ (self.anchor - w)
            confirmed = np.clip(along / self.drop, -1, 1) if self.drop > 0 else -1
            self.straight += a * (confirmed - self.straight)
            if min(self.warmed, self.peak) >= 1:
                self.credit = max(0, self.credit + k * (2.5 * confirmed - 1.25))
            self.early = abs(self.signal) if self.t <= 40 else self.early
            roots = self.sample([np.ones_like(weight) for weight in self.weights])
            steepness = shares @ (g**2 / roots)
            distance = np.abs(self.anchor - w) @ (g**2 / roots) / steepness
            landed = self.land(along, distance) if self.lone else 0
            self.resize(along, distance, max(0, left) * min(1, speed / self.noise(k)), landed)
            self.drop *= 1 - a
            self.anchor = self.anchor + a * (w - self.anchor)
            jitter = self.jitter if self.jitter > 0 else abs(self.agreement)
            self.signal = self.agreement / jitter
            self.alive += a * (live - self.alive)
            self.most_alive = max(self.most_alive, self.alive)
            target = 0 if self.trained else 4 * (1 - self.alive / self.most_alive) - self.slack
            self.x *= np.exp(k * gain * np.clip(self.signal - target, -1, 1))
        self.x = max(self.x, 0.5 * self.highest)
        self.w, self.g, self.path = w, g, 0.0

    def land(self, along, distance):
        step = max(self.leap, self.x * min(self.warmed, self.peak) * self.size)
        self.leap /= 2
        fitted = self.signal < 2 and self.t <= min(2 * self.vanished, self.vanished + 80)
        if fitted or self.newest >= 2 * max(self.slopes[:-1][:8]):
            return 0
        doublings = self.schedule()[0] * min(1, self.signal + 0.1)
        crept = self.size * 2**doublings if doublings > 0 and self.t > 80 else 0
        if self.agreement > self.usual_drop > 0 < along:
            self.leap = max(self.leap, min(1.3 * distance, 2 * step))
            return max(self.size, 0.3 * distance / self.x, crept)
        return crept

    def resize(self, along, distance, left, landed):
        warmed = min(self.warmed, self.peak) >= 1
        if self.has_head:
            self.head_leaves = (self.straight > 0.9 or self.credit > 80) and (warmed or self.steep)
        if self.has_head or self.rising:
            return
        late = warmed and (self.lone or self.t > 80)
        far = late and not self.trained and self.left > 0.4 and self.straight > 0.9
        building = self.signal > max(2 * self.early, self.straight <= 0.5)
        hidden = building and warmed and self.t > 80 and self.left < 0.4
        if self.lone and (hidden or (self.steep and self.size < self.granted)):
            far |= self.agreement > 0 and along > 0
        grown = max(landed, far * min(2 * self.size, 4 * distance))
        self.earned = max(self.earned, grown)
        most = max(self.granted, self.earned)
        if self.lone and (self.warmed < 1 or self.left > 0.4):
            self.size = np.clip(self.size * np.exp(left - 0.4), self.least, most)
        self.size = max(self.size, grown)
