"""The GPU test kit: see docs/gpu-kit.md. It starts on the standard library alone, before its wheels are unpacked."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
