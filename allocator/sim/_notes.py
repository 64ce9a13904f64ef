"""The ways in which this process's figures rest on estimates."""

WORKSPACES = "the workspaces of CUDA's libraries are estimates on the simulated device"
SHAPES = (
    "a shape depends on computed values, which the simulated device does not have: "
    "a mask selects every element, and any other computed size is 0"
)
VALUES = (
    "the program read values that kernels would have computed, and the simulated device runs none: "
    "if it branched on them, its figures may not hold on a GPU"
)

notes: list[str] = []


def note(text: str) -> bool:
    """Record a note once, and return whether it is new."""
    if new := text not in notes:
        notes.append(text)
    return new
