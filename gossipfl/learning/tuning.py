"""Every number of the default learning rule."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """The default rule's constants. Each comment gives the formula, and then the trade-off."""

    # Skew

    # The gap's direction is sampled this many steps apart, or an optimizer's momentum would pass for skew.
    skew_steps: int = 30
    # Each sample takes this part of the earlier ones' weight. Higher notices a change sooner, and takes more
    # chance for skew.
    skew_smoothing: float = 0.1
    # skew = (the samples' mean cosine - even_up_to) / (skewed_from - even_up_to), within 0 and 1. Lower
    # treats more fleets as skewed, which costs them time and no accuracy.
    even_up_to: float = 0.07
    skewed_from: float = 0.15

    # Pace

    # rest after an exchange = the training time that it cost / share, where the share rises with the skew
    # from the first of these to the second. More keeps nodes closer, and training is that much slower.
    time_share: float = 0.027
    skewed_time_share: float = 0.25
    # From this share of the budget, any other data counts as skewed. Exchanges carry the counts of work, and
    # stale ones make the fleet overrun its budget. Earlier costs more time.
    closing_from: float = 0.93
    # share *= fastest peer's speed / ours, up to this, beside other data. Only the slow node's exchanges hold
    # the fast one in; they cost the slow node its own few steps.
    max_haste: float = 4.0
    # Where data are skewed, `gossipfl run` waits rather than take more steps than this without a pull.
    # Accuracy falls quickly with more; fewer make training wait for the link more often.
    max_lead: int = 16

    # Influence

    # weight *= min(1, max_speed_lead * median speed of peers with other data / our speed). Higher lets a
    # fast node's classes take over; lower wastes its steps.
    max_speed_lead: float = 2.0

    # Trend

    # trend = min(1 - 1/N, (1 - skew) * max_trend) for N equally fast nodes. Nearer to 1, it overshoots.
    max_trend: float = 0.7
    # It is added at the first pull after this many steps. More cost less time, and come in larger lumps.
    trend_steps: int = 8

    # Tail average

    # Its horizon in steps = this * the steps so far. More forgives a more ragged end, and lags the training.
    tail_share: float = 0.03

    # Second moments

    # They go with one exchange in this many, beside other data. They change slowly, and cost as much as it.
    moments_every: float = 4

    # BatchNorm

    # Under skew, layers are held from this share of the budget. Earlier, training goes unnormalised for
    # longer; later, there is less time to fit the fleet's statistics. Infinity never holds them.
    hold_from: float = 0.6
    # ... and only once the learning rate is below this share of its peak, which is too high without them.
    hold_below_rate: float = 0.9
