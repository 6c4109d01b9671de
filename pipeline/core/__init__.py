"""Infrastructure that every other package uses: errors, logging, I/O, configuration and devices."""
