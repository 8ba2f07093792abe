"""The back end for rows in this process's memory."""
