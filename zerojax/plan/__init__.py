"""`python -m zerojax.plan`: a step's memory, communication and speed on hardware that is not there."""

from zerojax.plan.planning import plan
from zerojax.plan.report import Plan
from zerojax.plan.searching import Candidate, Search, search

__all__ = ["Candidate", "Plan", "Search", "plan", "search"]
