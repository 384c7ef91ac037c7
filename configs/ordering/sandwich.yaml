name: sandwich
