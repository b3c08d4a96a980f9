"""Gives the stand-in driver to every Python process that has this folder on its path, servers included."""

from tests.cuda import stand_in

stand_in.install()
