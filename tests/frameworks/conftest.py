"""Tests against libraries that are slow to import or to run. They need the extras `test` and `frameworks`."""

import torchferry as ferry

ferry.sim.enable(devices=2)
