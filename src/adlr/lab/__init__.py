"""The command line and all that it needs: data, models, training and reports."""
