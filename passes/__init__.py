"""One file a pass. Only sw-plan decides; the others apply what it recorded."""
