"""What a trace's row asks for besides text."""

from msgspec import Struct


class Picture(Struct):
    """An image before it has a key and a place. `name` is empty and `offset` is -1 where they are not known."""

    name: str
    width: int
    height: int
    tokens: int
    offset: int


class Asked(Struct):
    adapter: str = ""
    pictures: list[Picture] = []
    counted: bool = True  # whether the row's input tokens include its pictures'
    schema: str = ""
    samples: int = 1

    def cells(self) -> int:
        return 5 + 5 * len(self.pictures)

    @property
    def names_images(self) -> bool:
        return any(picture.name for picture in self.pictures)

    @property
    def changes_text(self) -> bool:
        return bool(self.adapter or self.pictures)
