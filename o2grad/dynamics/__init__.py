"""Training as a dynamical system. The names here are public; the modules are not."""

from o2grad.dynamics.cgd import CGD
from o2grad.dynamics.game import GameJacobian, game_jacobian
from o2grad.dynamics.lyapunov import Lyapunov
from o2grad.dynamics.measures import local_exponents, subspace_similarity
from o2grad.dynamics.twins import PERTURBATIONS, DistanceFit, fit_distance, perturbation

__all__ = [
    "CGD",
    "PERTURBATIONS",
    "DistanceFit",
    "GameJacobian",
    "Lyapunov",
    "fit_distance",
    "game_jacobian",
    "local_exponents",
    "perturbation",
    "subspace_similarity",
]
