"""The one graph builder, through which every front end makes IR."""
