"""The findings of a survey, and its one-sentence answer."""
