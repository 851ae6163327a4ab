"""From a router's logits to each token's experts and their weights, all in float32."""

from blockforge.backend import mx
from blockforge.spec import GroupsSpec, MoESpec


def scores_of(spec: MoESpec, logits: mx.array) -> mx.array:
    if spec.score == "sqrtsoftplus":
        softplus = mx.logaddexp(logits, 0)
        is_zero = softplus == 0  # where the root's infinite slope would make the gradient NaN
        return mx.where(is_zero, 0, mx.sqrt(mx.where(is_zero, 1, softplus)))
    return mx.softmax(logits, axis=-1) if spec.score == "softmax" else mx.sigmoid(logits)


def choose(
    spec: MoESpec, logits: mx.array, selection_bias: mx.array | None
) -> tuple[mx.array, mx.array]:
    """The chosen experts, best first, and their weights: both (..., top_k)."""
    scores = scores_of(spec, logits)
    if selection_bias is not None:
        merit = scores + selection_bias
    else:
        # The order is the same, but logits don't tie where a score rounds to 0 or 1.
        merit = scores if spec.groups else logits
    # Sorting puts NaN last, which would retire a broken expert without a sign. A softmax has
    # already spread a NaN logit to every score.
    if spec.score != "softmax" or selection_bias is not None:
        scores = mx.where(mx.isnan(merit).any(axis=-1, keepdims=True), mx.nan, scores)
    if spec.groups:
        merit = _within_best_groups(spec.groups, merit)
    experts = _best(merit, spec.top_k)
    weights = mx.take_along_axis(scores, experts, axis=-1)
    if spec.renormalize:
        weights = weights / (weights.sum(axis=-1, keepdims=True) + (spec.renormalize_eps or 1e-20))
    return experts, weights if spec.scale == 1 else weights * spec.scale


def load_balancing_loss(spec: MoESpec, logits: mx.array, experts: mx.array) -> mx.array:
    if not logits.size:  # no tokens, so no load to balance
        return mx.array(0.0)
    scores = scores_of(spec, logits).reshape(-1, spec.num_experts)
    shares = scores / (scores.sum(axis=-1, keepdims=True) + 1e-20)
    picks = mx.zeros(spec.num_experts).at[experts.flatten()].add(1)
    return spec.num_experts * (picks / len(scores) * shares.mean(axis=0)).sum()


def _best(merit: mx.array, count: int) -> mx.array:
    return mx.argsort(-mx.stop_gradient(merit), axis=-1)[..., :count]


def _within_best_groups(groups: GroupsSpec, merit: mx.array) -> mx.array:
    grouped = mx.unflatten(merit, -1, (groups.count, merit.shape[-1] // groups.count))
    leaders = mx.sort(mx.stop_gradient(grouped), axis=-1)[..., -(1 if groups.by == "max" else 2) :]
    best = _best(leaders.sum(axis=-1), groups.top_k)
    is_open = (best[..., None] == mx.arange(groups.count)).any(axis=-2)
    return mx.where(is_open[..., None], grouped, -mx.inf).reshape(merit.shape)
