"""What only PostgreSQL needs: its dialect, and its own forms of steps, trees and words."""
