"""`python -m zerojax.plan`: a step's memory and communication on hardware that is not there."""

from zerojax.plan.planning import plan
from zerojax.plan.report import Plan

__all__ = ["Plan", "plan"]
