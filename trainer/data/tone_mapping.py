"""Brings HDR and wide-gamut video to what an ordinary screen shows. PyAV's FFmpeg is built without `zscale`."""

import functools

import numpy as np

_PQ, _HLG = 16, 18  # FFmpeg's numbers for transfer curves, and below for primaries
_TO_BT709 = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],  # BT.2020
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],  # Display P3
}
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_WHITE_NITS, _PEAK_NITS = 203, 1000  # as in BT.2408
_KNEE = 0.3
"""Light below this share of white is kept as it is."""
_GAMMA, _HLG_GAMMA = 2.4, 1.2


def is_needed(transfer: int, primaries: int) -> bool:
    return transfer in (_PQ, _HLG) or primaries in _TO_BT709


def to_sdr(planes: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """From 16-bit RGB, channels first, to 8 bits of BT.709."""
    light = _light_of_levels(transfer)[planes]
    if transfer == _HLG:  # it records the scene's light, which a screen shows with more contrast
        light *= np.einsum("c,chw->hw", _BT2020_LUMA, light) ** (_HLG_GAMMA - 1) * (_PEAK_NITS / _WHITE_NITS)
    if primaries in _TO_BT709:
        light = np.einsum("dc,chw->dhw", np.array(_TO_BT709[primaries], np.float32), light)
    if transfer in (_PQ, _HLG):
        brightest = np.maximum(light.max(0), _KNEE)
        light *= _compressed(brightest) / brightest
    return (light.clip(0, 1) ** (1 / _GAMMA) * 255 + 0.5).astype(np.uint8)


@functools.cache
def _light_of_levels(transfer: int) -> np.ndarray:
    """The curves of BT.2100. White is 1, but for HLG, whose peak is."""
    signal = np.linspace(0, 1, 1 << 16)
    if transfer == _PQ:
        root = signal ** (32 / 2523)
        nits = 10_000 * ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
        light = nits / _WHITE_NITS
    elif transfer == _HLG:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        light = signal**_GAMMA
    return light.astype(np.float32)


def _compressed(light: np.ndarray) -> np.ndarray:
    """The Mobius curve: it leaves the knee with a slope of 1, and brings the peak to white."""
    above, room, reach = light - _KNEE, 1 - _KNEE, _PEAK_NITS / _WHITE_NITS - _KNEE
    return _KNEE + above / (1 + above * (1 / room - 1 / reach))
