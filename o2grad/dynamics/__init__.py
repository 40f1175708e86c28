"""Training as a dynamical system.

`Lyapunov` measures how chaotic a run is, `local_exponents` does so for one step, and `CGD` trains
without the chaotic directions. `game_jacobian` is the Hessian's counterpart for several players.
Twins are two runs that start slightly apart: `perturbation` gives their difference, in one of the
kinds in `PERTURBATIONS`, and `fit_distance` fits how they separate.
`Monitor` records the sharpness during training.
`TangentMap` is the derivative of a whole run, and gives its top exponents without bias at any size.

The names in `__all__` are public; the modules are not.
"""

from o2grad.dynamics.cgd import CGD
from o2grad.dynamics.game import GameJacobian, game_jacobian
from o2grad.dynamics.lyapunov import Lyapunov
from o2grad.dynamics.measures import local_exponents, subspace_similarity
from o2grad.dynamics.monitor import Monitor
from o2grad.dynamics.tangent_map import TangentMap
from o2grad.dynamics.twins import PERTURBATIONS, DistanceFit, fit_distance, perturbation

__all__ = [
    "CGD",
    "PERTURBATIONS",
    "DistanceFit",
    "GameJacobian",
    "Lyapunov",
    "Monitor",
    "TangentMap",
    "fit_distance",
    "game_jacobian",
    "local_exponents",
    "perturbation",
    "subspace_similarity",
]
