"""What the reports share: figures, and the page that holds them."""
