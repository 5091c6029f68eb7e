"""The neural-tangents side of one case. It runs in an environment of its own, without torch."""

import resource
import sys
import time

import jax
import numpy as np

jax.config.update("jax_enable_x64", True)

import neural_tangents as nt  # noqa: E402
from neural_tangents import stax  # noqa: E402


def main(given: str, out: str) -> None:
    """Time the predictions for the data in the file ``given``."""
    data = dict(np.load(given))
    kernel = stax.serial(stax.Dense(1), stax.Relu(), stax.Dense(1))[2]

    def predictions(X: jax.Array, y: jax.Array, X_test: jax.Array, times: jax.Array) -> jax.Array:
        d = X.shape[1]  # its kernel is eq. (2) over d
        predict = nt.predict.gradient_descent_mse(d * kernel(X, None, "nngp"), y[:, None])
        return predict(times, None, 0.0, d * kernel(X_test, X, "nngp"))[..., 0]

    compiled, seconds = jax.jit(predictions).lower(**data).compile(), []
    for _ in range(2):
        began = time.perf_counter()
        answer = compiled(**data).block_until_ready()
        seconds.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    np.savez(out, answer=answer, seconds=min(seconds), peak=peak)


if __name__ == "__main__":
    main(*sys.argv[1:])
