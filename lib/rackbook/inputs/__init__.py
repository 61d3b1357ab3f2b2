"""What users type and save: values, files and units."""
