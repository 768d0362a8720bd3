"""Looking through a kept dataset, and correcting it. Changes make a new version, so no run's data changes under it."""
