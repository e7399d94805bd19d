"""Update rules over flat slices, and schedules for their learning rate."""
