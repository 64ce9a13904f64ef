"""Where memory comes from: whole segments, pages, or pinned segments, behind one protocol."""
