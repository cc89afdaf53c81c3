"""Deblur an image by conjugate gradients, with one source for the CPU and for any GPU.

It finds the image x that minimises |blur(x) - observed|^2 + weight * |gradient(x)|^2.
Run it on your devices, or with `--virtual 2`.
"""

import argparse
import contextlib

import numpy
import scipy.sparse

import devicestack as ds
from devicestack import xp


@ds.cache_per_device
def blur_spectrum(shape, sigma):
    """The Fourier transform of the blur's kernel. Each device computes it once."""
    point = xp.zeros(shape)
    point[0, 0] = 1
    return xp.scipy.fft.rfft2(xp.scipy.ndimage.gaussian_filter(point, sigma, mode="wrap"))


@ds.cache_per_device
def roughness(shape):
    """The sparse matrix R for which x.R.x is |gradient(x)|^2. SciPy builds it, and it is moved."""
    steps = [scipy.sparse.eye(n - 1, n, 1) - scipy.sparse.eye(n - 1, n) for n in shape]
    rows, columns = (step.T @ step for step in steps)
    return ds.to_device(scipy.sparse.csr_matrix(scipy.sparse.kronsum(columns, rows)))


def blur(image, sigma):
    """An operator follows its input, whatever scope its caller has open."""
    with ds.get_device_from_array(image):
        spectrum = xp.scipy.fft.rfft2(image) * blur_spectrum(image.shape, sigma)
        return xp.scipy.fft.irfft2(spectrum, image.shape)


def conjugate_gradients(apply, right_side, steps):
    """Solve apply(x) = right_side. The steps are fixed, so no value has to visit the host."""
    x, residual, direction = xp.zeros_like(right_side), right_side, right_side
    size = (residual * residual).sum()
    for _ in range(steps):
        applied = apply(direction)
        length = size / ((direction * applied).sum() + 1e-300)  # a black image gives 0, not NaN
        x, residual = x + length * direction, residual - length * applied
        size, earlier = (residual * residual).sum(), size
        direction = residual + size / (earlier + 1e-300) * direction
    return x


def deblur(observed, sigma, weight=1e-3, steps=100):
    """The sharp image, on the device that holds the blurred one."""

    def normal_equations(x):  # a Gaussian blur is its own transpose
        penalty = (roughness(x.shape) @ x.ravel()).reshape(x.shape)
        return blur(blur(x, sigma), sigma) + weight * penalty

    with ds.get_device_from_array(observed):
        return conjugate_gradients(normal_equations, blur(observed, sigma), steps)


def photograph(sigma, shape=(48, 64)):
    """A scene of stripes and a disc, and its blurred, noisy picture. Both are on the host."""
    row, column = numpy.indices(shape)
    scene = 0.5 * (column // 6 % 2) + (numpy.hypot(row - 24, column - 32) < 12)
    return scene, blur(scene, sigma) + numpy.random.default_rng(0).normal(0, 0.002, shape)


def main():
    sigma = 1.5
    scene, observed = photograph(sigma)
    before = numpy.std(observed - scene)
    for device in dict.fromkeys([ds.cpu(), *ds.try_all_gpus()]):
        sharp = ds.to_cpu(deblur(ds.to_device(observed, device), sigma))
        print(f"On {device!r} the error fell from {before:.4f} to {numpy.std(sharp - scene):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--virtual", type=int, metavar="N")
    count = parser.parse_args().virtual
    with ds.testing.virtual_gpus(count) if count else contextlib.nullcontext():
        main()
