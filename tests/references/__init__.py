import numpy as np


def assert_follows(problem, tx, reference, rtol=1e-8):
    """The optimizer takes the reference's step sizes, which vary, and ends at its point."""
    x, _, log = problem.train(tx)
    expected_x, expected_alphas = reference
    assert np.ptp(expected_alphas) > 0.05 * abs(expected_alphas[0])
    np.testing.assert_allclose(log["step_size"], expected_alphas, rtol=rtol)
    np.testing.assert_allclose(x, expected_x, rtol=rtol, atol=rtol)
    return log
