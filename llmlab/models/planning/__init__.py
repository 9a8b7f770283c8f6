"""Works out how much memory each unit needs, and where the units fit."""
