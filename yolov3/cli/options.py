"""The options that say how to read a dataset."""

import click

images_option = click.option("--images", metavar="DIR", help="Find the images here, whatever paths the labels give.")
names_option = click.option("--names", metavar="FILE", help="One class name per line, in the order of the class ids.")
