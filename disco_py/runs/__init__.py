"""The run folder, `DIR/<task id>/`: what it records, and how a run resumes from it."""
