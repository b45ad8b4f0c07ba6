"""From a rank and a store to an engine with a link to every other rank."""
