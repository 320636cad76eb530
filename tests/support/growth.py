"""How work grows with its input, counted in function calls, which load does not alter."""

import cProfile
import pstats


def calls_made(function, *arguments):
    profile = cProfile.Profile()
    profile.runcall(function, *arguments)
    return pstats.Stats(profile).total_calls
