"""What the proxy tells operators about itself."""
