"""The one exception type that o2grad raises on purpose."""


class O2Error(RuntimeError):
    """A request that o2grad cannot answer exactly. The message gives the cause and a remedy."""


NOT_FINITE = (
    "The loss is finite, but its derivatives are not. Look for a sqrt, log, norm or division at "
    "zero, or an exp that overflows, and add an epsilon or use float64."
)
NO_PARAMETER = (
    "The loss reaches no trainable parameter of this model. Compute it from the model's output, "
    "outside torch.no_grad() and without detach(), and check that the parameters require grad."
)


def not_finite_at(places: list[str]) -> O2Error:
    return O2Error(
        f"The loss is finite, but its derivatives are not, at {'; or at '.join(places[:3])}. Keep "
        "that operation away from its singular point with an epsilon, or, if it overflows, use "
        "float64."
    )
