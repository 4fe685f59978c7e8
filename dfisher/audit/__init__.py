"""One detector for each issue type. All return rows of one issue table."""
