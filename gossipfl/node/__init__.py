"""join(), and the asyncio node that connects the layers below."""
