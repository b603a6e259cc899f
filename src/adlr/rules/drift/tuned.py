"""The 33 numbers that are tuned. A relative rate is a step over the size of the weights."""

from adlr.rules.drift.survey import ADAPTERS, FRESH, TRAINED

REACH = {  # the relative ceiling, times the span
    FRESH: 30.0,  # above it, wide transformers stall
    TRAINED: 13.0,  # about half of that at which pretrained encoders collapse
    ADAPTERS: 2.5,  # the same, for a span that counts ranks
}
TOP = 0.4  # however narrow the network
START = 0.05  # a relative rate that suits most narrow networks
FLOOR = 0.5  # of the highest rate so far: weights that turn back disagree at any rate
SLACK = 0.45  # the disagreement to put up with, since the best rates do cause some jitter
DYING = 4.0  # takes the slack away once about a tenth of the weights have lost their gradient
GAIN = 2.0  # a steady signal moves the rate as a power of the age, and this is the highest
WARM_UP = 2.5  # steps, over the root of the run's length: Adam's first are its most coherent
HORIZON = 2_000  # steps after which nothing slows down further, so that a long run still reacts
TRAIL = 3.0  # the anchor and the running means reach back about a quarter of the age
CHASE = (0.05, 0.15)  # shares of the slope that outlast the steps: between them, momentum is cut
FADE = 0.5  # of the pace at which a chase builds up: deep GANs do worse at 1
SURGE = 10.0  # a gradient over the largest so far: at 4, beginning afresh costs more than it saves
SGD_LENGTH = 5.0  # of SGD's step, in sizes: above it, GANs and pretrained encoders collapse
# An orthogonal step has the same effect at any width, so only depth bounds Muon on a fresh body.
MUON_REACH = 12.0  # over the number of matrices: deep post-norm transformers are fragile
MUON_TOP = 0.8  # narrow networks gain nothing above it
MUON_SLACK = 0.2  # its steps jitter less than Adam's at the best rate
MUON_TRAINED_REACH = 1.5  # for a span that counts ranks: above it, narrow models memorise
# The growth of the size.
STRAIGHT = 0.9  # a GAN's straightness is far below it, and a value network's just below
PATIENCE = 80  # steps for which any network may go straight
UNFINISHED = 0.4  # the share of the slope that steps should leave: with less, a probe memorises
BUILDING = 2.0  # the rise of a noisy lone layer's signal, over as many times the age, that counts
ROUGHLY_STRAIGHT = 0.5  # below it, a clipped probe's signal can rise so much by chance
LEAP = 1.3  # a lone layer's step, over its way from the anchor,
LANDING = 0.3  # and the same for the rate that it keeps: with less, noisy runs stall more often
EARLY = 8  # steps: enough to show a small batch's larger gradients, and too few for a GAN's critic
UNFELT = 0.1  # the disagreement that noise can feign: with more, regressions overshoot
RISING = 1.25  # a recent slope over the mean one, at which a regression stops growing
# Above either of these, GANs with a linear player spiral.
DISTANCE = 0.1  # the size that is granted, over the way to go that the first gradient shows
LONE_GROWTH = 4.0  # a lone layer may grow by so much, whatever its gradient
