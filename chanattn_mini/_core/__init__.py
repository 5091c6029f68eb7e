"""Input checks, devices, the memory budget and files: what every other layer leans on."""
