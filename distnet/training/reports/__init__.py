"""What a run tells: its history, progress, logs, plots and where its time went."""
