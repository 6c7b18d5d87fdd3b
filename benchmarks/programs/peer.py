"""A peer's coordinator: MODULE FUNCTION ARGUMENTS, the last as a JSON list."""

import json
import sys
from importlib import import_module

if __name__ == "__main__":
    module, function, arguments = sys.argv[1:]
    serve = getattr(import_module(f"benchmarks.systems.{module}"), function)
    print("listening on", serve(*json.loads(arguments)), file=sys.stderr)
    sys.stdin.read()
