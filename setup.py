"""Declares the C parts. They are optional: with no compiler, Python stands in for them."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(f"wlprof.{name.replace('/', '.')}", [f"wlprof/{name}.c"], optional=True)
        for name in (
            "recorder/_core",
            "recorder/_terminate",
            "recorder/cuda/_buffers",
            "engines/torch/_shortcut",
        )
    ]
)
