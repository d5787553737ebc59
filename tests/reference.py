"""Plain one-device training in NumPy's float64, written from the formulas and sharing no code with zerojax."""

import jax
import numpy as np

JORDAN = [(3.4445, -4.7750, 2.0315)] * 5
POLAR_EXPRESS = [
    (8.28721202, -23.59588652, 17.30038731),
    (4.10705911, -2.94784992, 0.54484311),
    (3.94869085, -2.90890212, 0.55181914),
    (3.31841966, -2.48848802, 0.51004894),
    (2.30065202, -1.66890398, 0.41880731),
]


def orthogonalize(matrix, coefficients="polar_express"):
    """Applies the polynomials to the singular values, with no iteration on matrices."""
    u, s, vt = np.linalg.svd(np.asarray(matrix, np.float64), full_matrices=False)
    s = s / (np.linalg.norm(s) or 1)
    margin = 1 if coefficients == "jordan" else 1.05 if max(matrix.shape) > 1.5 * min(matrix.shape) else 1.01
    for a, b, c in JORDAN if coefficients == "jordan" else POLAR_EXPRESS:
        s = a * (s / margin) + b * (s / margin) ** 3 + c * (s / margin) ** 5
    return u * s @ vt


def muon_direction(matrix):
    return 0.2 * np.sqrt(max(matrix.shape)) * orthogonalize(matrix)


def muon_directions(array, in_dims, out_dims):
    """Of an array whose other dims index a stack of matrices."""
    dims = [*in_dims, *out_dims]
    moved = np.moveaxis(array, dims, range(-len(dims), 0))
    rows, columns = (np.prod([array.shape[dim] for dim in side]) for side in (in_dims, out_dims))
    directions = [muon_direction(matrix) for matrix in moved.reshape(-1, rows, columns)]
    return np.moveaxis(np.reshape(directions, moved.shape), range(-len(dims), 0), dims)


def train(params, mean_loss, batches, *, lr, muon=(), weight_decay=0.0, clip=1.0):
    """Muon on the leaves of the flat dict `params` named in `muon`, AdamW on the rest. Returns weights and logs.

    As a dict, `muon` gives the input and output dims of each.
    """
    muon = muon if isinstance(muon, dict) else dict.fromkeys(muon, ((0,), (1,)))
    params = {name: np.asarray(value, np.float64) for name, value in params.items()}
    first, second = dict.fromkeys(params, 0.0), dict.fromkeys(params, 0.0)
    logs, value_and_grad = [], jax.jit(jax.value_and_grad(mean_loss))
    for t, batch in enumerate(batches, start=1):
        loss, grads = value_and_grad(params, batch)
        grads = {name: np.asarray(grad, np.float64) for name, grad in grads.items()}
        norm = np.sqrt(sum(np.sum(grad**2) for grad in grads.values()))
        logs.append((float(loss), norm))
        for name, grad in grads.items():
            grad = grad * (min(1, clip / norm) if clip else 1)
            if name in muon:
                first[name] = 0.95 * first[name] + 0.05 * grad
                direction = muon_directions(0.95 * first[name] + 0.05 * grad, *muon[name])
            else:
                first[name] = 0.9 * first[name] + 0.1 * grad
                second[name] = 0.95 * second[name] + 0.05 * grad**2
                direction = first[name] / (1 - 0.9**t) / (np.sqrt(second[name] / (1 - 0.95**t)) + 1e-8)
            params[name] = params[name] - lr * (direction + weight_decay * params[name])
    return params, logs
