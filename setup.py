"""The one build step that pyproject.toml cannot state."""

from setuptools import setup
from setuptools.command.build_ext import build_ext


class BuildAlsoInPlace(build_ext):
    """In a clone, Python imports the source folder rather than the installed package."""

    def run(self) -> None:
        super().run()
        if not self.inplace:
            self.copy_extensions_to_source()


setup(cmdclass={"build_ext": BuildAlsoInPlace})
