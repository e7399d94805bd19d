"""Where rows come from, and which of them make each rank's part of each batch."""
