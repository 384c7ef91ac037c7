name: attnres
group: 1
