"""How ranks find each other, talk, agree and wait."""
