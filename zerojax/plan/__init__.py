"""`python -m zerojax.plan`: a step's memory, communication and speed on hardware that is not there."""

from zerojax.plan.planner import plan
from zerojax.plan.ranking import Candidate, Search, search
from zerojax.plan.report import Plan

__all__ = ["Candidate", "Plan", "Search", "plan", "search"]
