"""What a rollout changed on its disk, its files, and grading it in a clean machine."""
