name: post
