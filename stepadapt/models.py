"""Convex models of the loss along the last step, and their proximal points.

A model `h(a)` stands for the loss at step size `a`. To add one, subclass `Model` with `fit` and
`loss`; the proximal point then comes from Newton's method.
"""

import abc
import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from stepadapt.core import checks, numerics
from stepadapt.core.numerics import Scalar

# Enough for the slowest case, in which every step bisects, to reach float32's precision.
_NEWTON_STEPS = 24
# A model without a minimum, under `beta=inf`, is searched up to this many times the step size.
_MAX_SEARCH_RATIO = 1e3
# Noise levels average about twenty steps, a compromise between variance and lag.
_NOISE_WEIGHT = 0.05


class Line(NamedTuple):
    """What is known of the loss `f` along the last step, from its start to its end.

    Attributes:
        step: The step size `a` that was applied; never 0.
        initial_slope: `f'(0) = g_old·v`.
        slope: `f'(a) = g·v`.
        initial_value: `f(0)`, or 0 unless the model has `needs_value`.
        value: `f(a)`, likewise.
    """

    step: Any
    initial_slope: Any
    slope: Any
    initial_value: Any = 0.0
    value: Any = 0.0

    @property
    def curvature(self) -> jax.Array:
        """The mean second derivative between the two ends."""
        return numerics.safe_divide(self.slope - self.initial_slope, self.step)

    def diagnostics(self) -> dict[str, jax.Array]:
        """The slopes at both ends, and the curvature between them."""
        return {name: getattr(self, name) for name in ("initial_slope", "slope", "curvature")}


UNMEASURED = Line(1.0, 0.0, 0.0)


class Fit(NamedTuple):
    """A fitted model.

    Attributes:
        coefficients: Whatever the model's `loss` takes.
        usable: Whether the fit is convex and can be trusted.
        state: The model's next state.
    """

    coefficients: Any
    usable: jax.Array
    state: Any = ()


class Model(abc.ABC):
    """A family of convex functions of the step size.

    It is not callable, or `optax.inject_hyperparams` would take it for a schedule.

    Attributes:
        needs_initial_slope: Whether `fit` reads `f'(0)`, so that the state shows `g_old`.
        needs_value: Whether `fit` reads the loss values, so that `update` needs `value=`.
    """

    needs_initial_slope: ClassVar[bool] = True
    needs_value: ClassVar[bool] = False

    def init(self, dtype: Any) -> Any:
        """The model's first state: a small tree of arrays."""
        return ()

    @abc.abstractmethod
    def fit(self, line: Line, state: Any) -> Fit:
        """Fits the model to the last step."""

    @abc.abstractmethod
    def loss(self, coefficients: Any, a: jax.Array) -> jax.Array:
        """The fitted `h(a)`, up to a constant. It must be convex and twice differentiable."""

    def proximal_point(self, coefficients: Any, alpha: jax.Array, beta: jax.Array) -> jax.Array:
        """`argmin h(a) + (a - alpha)² / 2β`, by Newton steps that bisect when they overshoot."""

        def compute_residual(a: jax.Array) -> jax.Array:
            return jax.grad(self.loss, argnums=1)(coefficients, a) + (a - alpha) / beta

        def take_step(_: int, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            a, low, high, last_move = carry
            r, derivative = jax.value_and_grad(compute_residual)(a)
            low, high = jnp.where(r < 0, a, low), jnp.where(r > 0, a, high)
            move = numerics.safe_divide(-r, derivative)
            is_bracketed = (low <= a + move) & (a + move <= high) & (derivative > 0)
            new = jnp.where(is_bracketed & (jnp.abs(move) <= last_move), a + move, (low + high) / 2)
            # Moves of the size of rounding errors need not shrink, and must not start a bisection.
            rounding = jnp.finfo(a.dtype).eps ** 0.5 * jnp.abs(new)
            return new, low, high, jnp.maximum(0.9 * jnp.abs(new - a), rounding)

        # By convexity, the root lies between `alpha` and the linear model's proximal point.
        slope, radius = compute_residual(alpha), _MAX_SEARCH_RATIO * jnp.abs(alpha)
        bound = alpha - jnp.sign(slope) * jnp.minimum(
            jnp.abs(slope) * jnp.minimum(beta, numerics.safe_divide(radius, jnp.abs(slope))), radius
        )
        low, high = jnp.minimum(alpha, bound), jnp.maximum(alpha, bound)
        margin = 1e-3 * (high - low)  # keeps the linear model's proximal point in the bracket
        start = (alpha, low - margin, high + margin, 2 * (high - low))
        return jax.lax.fori_loop(0, _NEWTON_STEPS, take_step, start)[0]


@dataclasses.dataclass(frozen=True)
class Linear(Model):
    """`h(a) = f'(α)·a`. Its proximal point is hypergradient descent (thesis, 4.4)."""

    needs_initial_slope: ClassVar[bool] = False

    def fit(self, line: Line, state: Any) -> Fit:
        """Takes the slope at the end of the step."""
        return Fit(line.slope, jnp.asarray(True))

    def loss(self, coefficients: Any, a: jax.Array) -> jax.Array:
        """The line."""
        return coefficients * a

    def proximal_point(self, coefficients: Any, alpha: jax.Array, beta: jax.Array) -> jax.Array:
        """A gradient step on `alpha`."""
        return alpha - beta * coefficients


@dataclasses.dataclass(frozen=True)
class Quadratic(Model):
    """`h(a) = f'(0)·a + c·a²/2` through both slopes. Its proximal point is PQ (thesis, 5.15).

    Attributes:
        max_curvature: The thesis's `M`. A fit is used if `0 ≤ c ≤ M` and `f'(0) < 0`.
    """

    max_curvature: Scalar = math.inf

    def __post_init__(self) -> None:
        checks.require_positive_or_infinite("max_curvature", self.max_curvature)

    def _create_fit(self, slope: jax.Array, curvature: jax.Array, state: Any = ()) -> Fit:
        bound = jnp.asarray(self.max_curvature, curvature.dtype)
        return Fit((slope, curvature), (curvature >= 0) & (curvature <= bound) & (slope < 0), state)

    def fit(self, line: Line, state: Any) -> Fit:
        """Matches both slopes."""
        return self._create_fit(line.initial_slope, line.curvature)

    def loss(self, coefficients: Any, a: jax.Array) -> jax.Array:
        """The parabola."""
        slope, curvature = coefficients
        return a * (slope + curvature * a / 2)

    def proximal_point(self, coefficients: Any, alpha: jax.Array, beta: jax.Array) -> jax.Array:
        """A damped Newton step on `alpha`, in the form that cannot round to a negative number."""
        slope, curvature = coefficients
        damping = curvature + 1 / beta
        return jnp.where(damping > 0, numerics.safe_divide(alpha / beta - slope, damping), alpha)


class NoiseLevels(NamedTuple):
    """The running estimates of `WeightedQuadratic`: mean absolute changes from step to step."""

    value_change: jax.Array
    slope_change: jax.Array
    last_slope: jax.Array


@dataclasses.dataclass(frozen=True)
class WeightedQuadratic(Quadratic):
    """The least-squares parabola through both slopes and both loss values (thesis, 5.3 to 5.6).

    Each observation is weighted by its noise. As the loss values' noise grows, this tends to
    `Quadratic`. The rule needs `value=`.

    Attributes:
        value_noise: The standard deviation of a loss value. By default it is estimated from how
            much the values change from step to step, beyond what the slopes explain.
        slope_noise: That of a slope. By default it is estimated from how much successive slopes
            differ.
    """

    needs_value: ClassVar[bool] = True
    value_noise: Scalar | None = None
    slope_noise: Scalar | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.value_noise is None) != (self.slope_noise is None):
            raise ValueError(
                "Pass both value_noise and slope_noise, or neither to have them estimated; got "
                f"value_noise={self.value_noise} and slope_noise={self.slope_noise}."
            )
        if self.value_noise is not None:
            checks.require_positive("value_noise", self.value_noise)
            checks.require_positive("slope_noise", self.slope_noise)

    def init(self, dtype: Any) -> NoiseLevels:
        """Both averages start at zero; their common bias cancels in the fit."""
        return NoiseLevels(*(jnp.zeros((), dtype) for _ in NoiseLevels._fields))

    def fit(self, line: Line, state: NoiseLevels) -> Fit:
        """(A.1) with one noise level for both values and one for both slopes.

        The curvature is then `Quadratic`'s. The mean slope is a blend of the two slopes' mean and
        the secant through the values, each weighted by its precision.
        """
        residual = (
            line.value - line.initial_value - line.step * (line.slope + line.initial_slope) / 2
        )
        state = NoiseLevels(
            numerics.update_average(state.value_change, jnp.abs(residual), _NOISE_WEIGHT),
            numerics.update_average(
                state.slope_change, jnp.abs(line.slope - state.last_slope), _NOISE_WEIGHT
            ),
            line.slope,
        )
        value_noise, slope_noise = state[:2]
        if self.value_noise is not None:
            noise = (self.value_noise, self.slope_noise)
            value_noise, slope_noise = (jnp.asarray(x, line.step.dtype) for x in noise)
        # Scaled to sum to 1, so that their squares cannot overflow.
        slope_fraction = numerics.safe_divide(
            jnp.abs(line.step) * slope_noise, jnp.abs(line.step) * slope_noise + 2 * value_noise
        )
        secant_weight = slope_fraction**2 / (slope_fraction**2 + (1 - slope_fraction) ** 2)
        slope = line.initial_slope + secant_weight * residual / line.step
        return self._create_fit(slope, line.curvature, state)


@dataclasses.dataclass(frozen=True)
class PseudoHuber(Model):
    """`h(a) = k·w·sqrt(1 + ((a - m)/w)²)`: quadratic near its minimum `m`, and linear far from it.

    `m` is where the slopes' secant crosses zero, and `k` matches the slope at the end of the
    step. Its proximal point has no closed form, and comes from Newton's method.

    Attributes:
        width: `w`, the half-width of the rounded part, in units of the last step. As it grows,
            this tends to `Quadratic`.
    """

    width: Scalar = 1.0

    def __post_init__(self) -> None:
        checks.require_positive("width", self.width)

    def fit(self, line: Line, state: Any) -> Fit:
        """Usable where the step began downhill and the slope rose."""
        usable = (line.initial_slope < 0) & (line.slope > line.initial_slope)
        increase = jnp.where(usable, line.slope - line.initial_slope, 1)
        minimum = jnp.where(usable, -line.initial_slope / increase, 1)  # in steps, like the width
        width = jnp.asarray(self.width, increase.dtype)
        max_slope = increase * jnp.hypot(width, 1 - minimum)
        return Fit((max_slope, minimum * line.step, width * line.step), usable)

    def loss(self, coefficients: Any, a: jax.Array) -> jax.Array:
        """The hyperbola."""
        max_slope, minimum, width = coefficients
        return max_slope * width * jnp.sqrt(1 + ((a - minimum) / width) ** 2)
