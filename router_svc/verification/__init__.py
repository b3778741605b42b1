"""Checks a reply against its receipt, by drawing its tokens again."""
