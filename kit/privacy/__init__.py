"""Makes text safe to show and to share. docs/sharing.md has the rules."""
