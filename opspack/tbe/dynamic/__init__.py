"""Dynamic tables: the maps from raw ids to rows, and the ops that read and change them."""
